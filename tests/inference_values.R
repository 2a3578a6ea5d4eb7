# Writes inference_values.json. Run from this folder: Rscript inference_values.R
# The data sets ship with R (datasets, MASS); the rows go into the file so that the tests need no R.
suppressMessages({library(MASS); library(nnet); library(sandwich); library(brglm2); library(jsonlite)})
exact <- glm.control(epsilon = 1e-15, maxit = 100)
errors <- function(covariance) unname(sqrt(diag(covariance)))
# glm's weights lag its estimates by a step, so fit once more from the optimum.
settled <- function(fit) update(fit, start = coef(fit))

described <- function(fit, cluster) list(
  X = unname(model.matrix(fit)[, -1]), y = unname(fit$y), cluster = cluster,
  estimate = unname(coef(fit)), std_err = errors(vcov(fit)), p_value = unname(coef(summary(fit))[, 4]),
  sandwich = sapply(paste0("HC", 0:3), function(type) errors(vcovHC(fit, type)), simplify = FALSE),
  clustered = sapply(c("HC0", "HC1"), function(type) errors(vcovCL(fit, cluster, type)), simplify = FALSE),
  profile = unname(t(suppressMessages(confint(profile(fit, del = 0.02, maxsteps = 400))))),
  deviance = deviance(fit), null_deviance = fit$null.deviance, aic = AIC(fit), bic = BIC(fit),
  without_first = deviance(glm.fit(model.matrix(fit)[, -2], fit$y, fit$prior.weights, offset = fit$offset,
    family = binomial(), control = exact)) - deviance(fit),
  link = unname(predict(fit)[1:3]), link_error = unname(predict(fit, se.fit = TRUE)$se.fit[1:3])
)

infert$shift <- round(sin(seq_len(nrow(infert))), 2)
plain <- settled(glm(case ~ age + parity + induced + spontaneous + offset(shift), binomial, infert, control = exact))
counts <- settled(glm(cbind(ncases, ncontrols) ~ unclass(agegp) + unclass(tobgp) + unclass(alcgp), binomial, esoph,
  control = exact))
infert$weight <- 1 + seq_len(nrow(infert)) %% 7 / 3
survey <- settled(glm(case ~ age + parity + induced + spontaneous, quasibinomial, infert, weight, control = exact))

flats <- multinom(Sat ~ Infl + Cont, housing, Freq, Hess = TRUE, reltol = 1e-16, maxit = 1000, trace = FALSE)
strict <- list(type = "AS_mean", epsilon = 1e-12, maxit = 1000)
housing$Sat <- factor(housing$Sat, ordered = FALSE)
few <- housing[rep(1:72, housing$Freq %/% 25), ]
reduced <- do.call(brmultinom, c(list(Sat ~ Infl + Cont, few), strict))
cars <- glm(am ~ wt + qsec + vs, binomial, mtcars, method = "brglmFit", control = strict)

writeLines(toJSON(digits = NA, auto_unbox = TRUE, list(
  plain = c(described(plain, infert$stratum), list(options = list(offset = infert$shift))),
  trials = c(described(counts, seq_len(nrow(esoph)) %% 11),
    list(options = list(sample_weight = unname(counts$prior.weights), weight_kind = "trials"))),
  sampling = list(sample_weight = infert$weight, estimate = unname(coef(survey)), std_err = errors(sandwich(survey))),
  multinomial = list(X = unname(model.matrix(flats)[, -1]), y = as.integer(housing$Sat), sample_weight = housing$Freq,
    estimate = unname(t(coef(flats))), std_err = unname(t(summary(flats)$standard.errors)),
    deviance = deviance(flats), aic = AIC(flats)),
  firth = list(X = unname(model.matrix(cars)[, -1]), y = mtcars$am, estimate = unname(coef(cars)),
    std_err = errors(vcov(cars))),
  firth_multinomial = list(X = unname(model.matrix(~ Infl + Cont, few)[, -1]), y = as.integer(few$Sat),
    estimate = unname(t(coef(reduced))), std_err = unname(t(summary(reduced)$standard.errors)))
)), "inference_values.json")
