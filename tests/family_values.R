# Writes family_values.json. Run from this folder: Rscript family_values.R
# The data sets ship with R (datasets, MASS); the rows go into the file so that the tests need no R.
suppressMessages({library(MASS); library(survival); library(glmnet); library(car); library(jsonlite)})
library(marginaleffects)
exact <- glm.control(epsilon = 1e-15, maxit = 200)
settled <- function(fit) update(fit, start = coef(fit))  # glm's weights lag its estimates by a step
described <- function(fit) list(estimate = unname(coef(fit)), std_err = unname(sqrt(diag(vcov(fit)))),
  log_likelihood = as.numeric(logLik(fit)))

infert$education <- as.character(infert$education)
link <- function(name) {
  run <- function(start) glm(case ~ age + parity + induced + spontaneous, binomial(name), infert, start = start,
    control = exact)
  described(Reduce(function(fit, step) run(coef(fit)), 1:20, run(NULL)))  # scoring converges slowly off the logit
}
small <- settled(glm(case ~ age + spontaneous, binomial, infert, control = exact))
large <- settled(glm(case ~ age + education + induced + spontaneous * parity, binomial, infert, control = exact))
tests <- Anova(large)

frame <- transform(infert, treated = 1 * (induced > 0))
curved <- settled(glm(case ~ treated * age + I(age^2) + education + spontaneous, binomial, frame, control = exact))
effects <- lapply(list(
  at = avg_predictions(curved, variables = list(age = c(25, 40))),
  by = avg_predictions(curved, by = "education"),
  difference = avg_comparisons(curved, variables = "treated", by = "education"),
  two_ages = avg_comparisons(curved, variables = list(age = c(25, 40))),
  ratio = avg_comparisons(curved, variables = "treated", comparison = "lnratioavg"),
  odds_ratio = avg_comparisons(curved, variables = "treated", comparison = "lnoravg"),
  slope = avg_slopes(curved, variables = "age", eps = 0.01)  # a smaller step drowns its error in rounding
), function(found) list(found$estimate, found$std.error))

ordered <- polr(Sat ~ Infl + Type + Cont, housing, Freq, Hess = TRUE, control = list(reltol = 1e-16, maxit = 1000))
ordered <- update(ordered, start = c(coef(ordered), ordered$zeta))
by_strata <- function(set) described(clogit(case ~ spontaneous + induced + strata(set), cbind(infert, set),
  control = coxph.control(eps = 1e-12, toler.chol = 1e-14)))

glmnet.control(fdev = 0, devmax = 1, epsnr = 1e-14, mxitnr = 1000)
alphas <- c(20, 5, 1)
pima <- as.matrix(Pima.tr[, 1:6])
weight <- 1 + seq_len(nrow(pima)) %% 3
scaled <- glmnet(pima, Pima.tr$type, "binomial", weight, alpha = 0.5, lambda = alphas / sum(weight), thresh = 1e-20,
  maxit = 1e8)
glass <- round(scale(fgl[, 1:6]), 3)
kind <- pmin(as.integer(fgl$type), 3)
grouped <- glmnet(glass, factor(kind), "multinomial", type.multinomial = "grouped", standardize = FALSE,
  lambda = alphas / nrow(glass), thresh = 1e-20, maxit = 1e8)

writeLines(toJSON(digits = NA, auto_unbox = TRUE, dataframe = "columns", list(
  infert = infert, housing = housing, probit = link("probit"), cloglog = link("cloglog"),
  ordinal = list(estimate = unname(c(ordered$zeta, coef(ordered))),
    std_err = unname(sqrt(diag(vcov(ordered)))[c(7:8, 1:6)]), log_likelihood = as.numeric(logLik(ordered)),
    fitted = unname(fitted(ordered)[1:6, ])),
  effects = effects, matched = by_strata(infert$stratum), pooled = by_strata(infert$pooled.stratum),
  report = list(terms = rownames(tests), statistic = tests$`LR Chisq`, df = tests$Df,
    nested = anova(small, large)$Deviance[2], vif = as.list(suppressMessages(vif(large))[, 1]),
    fitted = unname(fitted(large)[1:9]), leverage = unname(hatvalues(large)[1:9]),
    cook = unname(cooks.distance(large)[1:9]),
    residuals = sapply(c("deviance", "pearson", "response"), function(kind) unname(residuals(large, kind)[1:9]),
      simplify = FALSE)),
  standardized = list(X = unname(pima), y = as.integer(Pima.tr$type), sample_weight = weight, alphas = alphas,
    coef = unname(t(as.matrix(scaled$beta))), intercept = unname(scaled$a0)),
  grouped = list(X = unname(glass[, ]), y = kind, alphas = alphas,
    coef = unname(aperm(sapply(grouped$beta, as.matrix, simplify = "array"), c(2, 1, 3))))
)), "family_values.json")
