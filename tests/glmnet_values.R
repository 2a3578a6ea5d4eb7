# Writes glmnet_values.json. Run from this folder: Rscript glmnet_values.R
# The data sets ship with R (MASS, datasets); the rows go into the file so that the tests need no R.
suppressMessages({library(MASS); library(glmnet)})
glmnet.control(fdev = 0, devmax = 1, epsnr = 1e-14, mxitnr = 1000)
numbers <- function(x) paste0("[", paste(sub("Inf", "Infinity", sprintf("%.12g", x)), collapse = ","), "]")
nested <- function(m) if (length(dim(m)) < 2) numbers(m) else paste0("[", paste(apply(m, 1, nested), collapse = ","), "]")
object <- function(fields) paste0("{\n", paste(sprintf('"%s": %s', names(fields), fields), collapse = ",\n"), "\n}")

case <- function(X, y, l1_ratio, extras) {
  n <- nrow(X); p <- ncol(X); K <- max(y) + 1
  weight <- if (extras) 1 + seq_len(n) %% 3 else rep(1, n)
  offset <- matrix(extras * round(sin(seq_len(n * K)), 2) / 2, n)[, if (K == 2) 1 else 1:K]
  factor <- if (extras) c(2, 0, rep(1, p - 2)) else rep(1, p)  # its mean is 1, so glmnet does not rescale it
  lower <- if (extras) c(-Inf, -Inf, -0.3, rep(-Inf, p - 3)) else rep(-Inf, p)
  upper <- if (extras) c(rep(Inf, p - 1), 0.1) else rep(Inf, p)
  run <- function(...) glmnet(X, factor(y), if (K == 2) "binomial" else "multinomial", weight, offset, l1_ratio,
    penalty.factor = factor, lower.limits = lower, upper.limits = upper, standardize = FALSE, thresh = 1e-20,
    maxit = 1e8, ...)
  alphas <- c(20, 5, 1)
  fit <- run(lambda = alphas / sum(weight))
  beta <- if (K == 2) t(as.matrix(fit$beta)) else aperm(sapply(fit$beta, as.matrix, simplify = "array"), c(2, 1, 3))
  response <- predict(fit, X[1:5, ], newoffset = if (K == 2) offset[1:5] else offset[1:5, ], type = "response")
  object(list(
    l1_ratio = l1_ratio, sample_weight = numbers(weight), offset = nested(offset), penalty_factor = numbers(factor),
    bounds = nested(rbind(lower, upper)), alphas = numbers(alphas), coef = nested(beta),
    cross_entropy = numbers(deviance(fit) / 2), probabilities = nested(aperm(response, if (K == 2) 2:1 else c(3, 1, 2)))
  ))
}

data_set <- function(X, y) {
  X <- round(scale(X), 3)
  folds <- seq_along(y) %% 5
  # glmnet's lambda is per row, so a fold's penalty already shrinks with its share of the rows.
  cv <- cv.glmnet(X, factor(y), family = if (max(y) == 1) "binomial" else "multinomial", foldid = folds + 1,
    lambda = 20 * 0.7^(0:11) / length(y), standardize = FALSE, thresh = 1e-18, maxit = 1e8)
  top <- glmnet(X, factor(y), if (max(y) == 1) "binomial" else "multinomial", standardize = FALSE, nlambda = 5)$lambda[1]
  object(list(
    X = nested(X), y = numbers(y), first_alpha = sprintf("%.12g", top * length(y)),
    lasso = case(X, y, 1, FALSE), elastic_net = case(X, y, 0.5, FALSE), ridge_with_extras = case(X, y, 0, TRUE),
    lasso_with_extras = case(X, y, 1, TRUE), elastic_net_with_extras = case(X, y, 0.5, TRUE),
    cv = object(list(
      folds = numbers(folds), alphas = numbers(cv$lambda * length(y)), scores = numbers(cv$cvm / 2),
      std_err = numbers(cv$cvsd / 2), chosen = numbers(c(cv$lambda.min, cv$lambda.1se) * length(y))
    ))
  ))
}

writeLines(object(list(
  two_classes = data_set(as.matrix(Pima.tr[, 1:6]), as.integer(Pima.tr$type) - 1),
  three_classes = data_set(as.matrix(fgl[, 1:6]), pmin(as.integer(fgl$type), 3) - 1)
)), "glmnet_values.json")
