# Times glmnet on the arrays in a folder: Rscript glmnet.R FOLDER N_ROWS L1_RATIO THRESHOLD
suppressMessages(library(glmnet))
arguments <- commandArgs(TRUE)
setwd(arguments[1])
n <- as.numeric(arguments[2])
numbers <- function(name) readBin(name, "double", file.size(name) / 8)
X <- if (file.exists("dense")) matrix(numbers("dense"), n) else {
  starts <- numbers("starts")
  sparseMatrix(numbers("rows"), p = starts, x = numbers("values"), dims = c(n, length(starts) - 1), index1 = FALSE)
}
y <- factor(numbers("y"))
glmnet.control(fdev = 0, devmax = 1)  # or it may end the path early
options <- list(X, y, family = if (nlevels(y) > 2) "multinomial" else "binomial", lambda = numbers("alphas") / n,
  alpha = as.numeric(arguments[3]), thresh = as.numeric(arguments[4]), standardize = FALSE, maxit = 1e7)
run <- function() {
  call <- function(f, ...) do.call(f, c(list(quote(X), quote(y)), options[-(1:2)], list(...)))
  if (file.exists("folds")) call("cv.glmnet", foldid = numbers("folds") + 1)$glmnet.fit else call("glmnet")
}
seconds <- system.time(fit <- run())[["elapsed"]]
if (seconds < 1) seconds <- min(seconds, system.time(run())[["elapsed"]])
by_class <- if (nlevels(y) > 2) coef(fit) else list(coef(fit))
writeBin(c(seconds, unlist(lapply(by_class, function(table) as.vector(as.matrix(table))))), "answer")
