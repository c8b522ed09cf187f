# Rscript laws.R LAW DATA.csv: -2LL with all constants, then the estimates, then the coefficients' standard errors.
arguments <- commandArgs(TRUE)
law <- arguments[1]
data <- read.csv(arguments[2])
if (law == "weibull") {
  fit <- survival::survreg(survival::Surv(DV, CENS == 0) ~ X + ARM, data, dist = "weibull")
  results <- c(-2 * logLik(fit), coef(fit), 1 / fit$scale, sqrt(diag(vcov(fit)))[1:3])
} else {
  fit <- lme4::glmer(DV ~ TIME + X + (1 | ID), data, family = law, nAGQ = 25)
  # With more than one node, glmer's log-likelihood is relative to that of the saturated model.
  saturated <- if (law == "poisson") sum(dpois(data$DV, data$DV, log = TRUE)) else 0
  results <- c(-2 * (logLik(fit) + saturated), lme4::fixef(fit), lme4::getME(fit, "theta"), sqrt(diag(as.matrix(vcov(fit)))))
}
cat(sprintf("%.7f", results), "\n")
