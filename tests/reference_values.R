# Writes reference_values.json. Run from this folder: Rscript reference_values.R
# The data sets ship with R (datasets, MASS); the rows go into the file so that the tests need no R.
suppressMessages({library(MASS); library(nnet)})
exact <- glm.control(epsilon = 1e-14, maxit = 100)
numbers <- function(x) paste0("[", paste(sprintf("%.15g", x), collapse = ","), "]")
rows <- function(m) paste0("[", paste(apply(m, 1, numbers), collapse = ","), "]")
entry <- function(name, ...) {
  fields <- list(...)
  sprintf('"%s": {\n  %s\n}', name, paste(sprintf('"%s": %s', names(fields), fields), collapse = ",\n  "))
}
binary <- function(name, formula, data) {
  fit <- glm(formula, binomial, data, control = exact)
  offset <- if (is.null(fit$offset)) 0 * fit$y else fit$offset
  entry(name, X = rows(model.matrix(fit)[, -1, drop = FALSE]), y = numbers(fit$y), weight = numbers(fit$prior.weights),
        offset = numbers(offset), estimate = numbers(coef(fit)))
}
housed <- multinom(Sat ~ Infl + Type + Cont, housing, weights = Freq, reltol = 1e-16, maxit = 2000, trace = FALSE)
writeLines(c("{", paste(c(
  binary("mtcars", am ~ hp + wt, mtcars),
  binary("infert", case ~ age + parity + education + induced + spontaneous, infert),
  binary("infert_with_offset", case ~ parity + spontaneous + offset(-age / 10), infert),
  binary("menarche_counts", cbind(Menarche, Total - Menarche) ~ Age, menarche),
  entry("housing", X = rows(model.matrix(~ Infl + Type + Cont, housing)[, -1]), y = numbers(as.integer(housing$Sat)),
        weight = numbers(housing$Freq), estimate = rows(t(coef(housed))))
), collapse = ",\n"), "}"), "reference_values.json")
