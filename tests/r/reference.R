# Writes what R finds for the tests in test_summary_against_r.py, which do not need R themselves.
# Usage: python tests/r/election.py | Rscript tests/r/reference.R > tests/r/reference.json
options(warn = -1)
suppressPackageStartupMessages({
  library(splines); library(sandwich); library(car); library(survey); library(marginaleffects)
  library(logistf); library(nnet); library(ordinal)
})
d <- read.csv(file("stdin"), stringsAsFactors = TRUE)
d$party <- factor(d$party, c("democrat", "independent", "republican"))
tight <- glm.control(epsilon = 1e-14, maxit = 100)
out <- list()
se <- function(v) sqrt(diag(v))
wald <- function(fit, pattern, ...) {
  rows <- diag(length(coef(fit)))[grepl(pattern, names(coef(fit))), , drop = FALSE]
  test <- linearHypothesis(fit, rows, ...)
  c(test[2, ncol(test) - 1], test$Df[2], test[2, ncol(test)])
}
# marginaleffects 0.32 agrees with a difference of predictions only if it is given one variable at a
# time, and a spline's knots are spelt out.
slopes <- function(fit, variables, ...) {
  unlist(lapply(variables, function(variable) {
    found <- avg_slopes(fit, variables = variable, eps = 0.01, numderiv = "fdcenter", ...)
    rbind(found$estimate, found$std.error)
  }))
}

stopifnot(quantile(d$age, c(0, 0.5, 1)) == c(19, 44, 91))
binary <- glm(
  vote ~ school * reader + bs(age, knots = 44, Boundary.knots = c(19, 91)) + log(income),
  binomial, d, control = tight
)
covariances <- list(
  nonrobust = vcov(binary), HC0 = vcovHC(binary, "HC0"), HC1 = vcovHC(binary, "HC1"),
  HC3 = vcovHC(binary, "HC3"), cluster = vcovCL(binary, ~place, type = "HC1"),
  two_way = vcovCL(binary, ~place + age, type = "HC1")
)
out$binary_coef <- coef(binary)
for (name in names(covariances)) {
  v <- covariances[[name]]
  out[[paste0("binary_cov_", name)]] <- v[c(2, 9), ]
  out[[paste0("binary_se_", name)]] <- se(v)
  out[[paste0("binary_wald_", name)]] <- c(
    wald(binary, "^school[a-z]*$", vcov. = v), wald(binary, "^bs", vcov. = v),
    wald(binary, ":", vcov. = v)
  )
  out[[paste0("binary_slopes_", name)]] <- slopes(binary, c("age", "income", "reader", "school"), vcov = v)
}
smaller <- glm(vote ~ school + age, binomial, d, control = tight)
out$binary_lr <- unlist(anova(smaller, binary, test = "LRT")[2, c(4, 3, 5)])
link <- predict(binary, d[1:4, ], se.fit = TRUE)
out$binary_interval <- t(plogis(link$fit + outer(link$se.fit, qnorm(c(0.5, 0.025, 0.975)))))
out$binary_profile <- t(suppressMessages(confint(smaller)))

designs <- list(
  weights = svydesign(~1, weights = ~weight, data = d),
  strata = svydesign(~1, strata = ~region, weights = ~weight, data = d),
  clusters = svydesign(~place, weights = ~weight, data = d),
  both = svydesign(~place, strata = ~region, weights = ~weight, data = d, nest = TRUE)
)
designs$domain <- subset(designs$both, age > 60)
for (name in names(designs)) {
  fit <- svyglm(vote ~ school + age, designs[[name]], family = quasibinomial, control = tight)
  out[[paste0("survey_", name)]] <- t(cbind(summary(fit)$coefficients, confint(fit)))
  test <- regTermTest(fit, ~school)
  out[[paste0("survey_wald_", name)]] <- c(test$Ftest * test$df, test$df, test$p)
}

multinomial <- multinom(party ~ school + age + reader, d, reltol = 1e-15, maxit = 1000, trace = FALSE)
out$multinomial_cov <- vcov(multinomial)
out$multinomial_wald <- with(list(b = c(t(coef(multinomial))), at = c(2, 3, 7, 8)),
  b[at] %*% solve(vcov(multinomial)[at, at], b[at]))
out$multinomial_slopes <- slopes(multinomial, c("age", "reader"))
out$multinomial_lr <- unlist(
  anova(multinom(party ~ age, d, reltol = 1e-15, trace = FALSE), multinomial)[2, c(6, 5, 7)])

d$party <- as.ordered(d$party)
cumulative <- clm(party ~ school + age + reader, data = d, control = list(gradTol = 1e-10))
out$ordinal_cov <- vcov(cumulative)
out$ordinal_se_HC0 <- se(sandwich(cumulative))
out$ordinal_profile <- t(confint(cumulative))
predicted <- predict(cumulative, d[1:2, c("school", "age", "reader")], interval = TRUE)
out$ordinal_interval <- rbind(c(t(predicted$fit)), c(t(predicted$lwr)), c(t(predicted$upr)))
out$ordinal_slopes <- slopes(cumulative, c("age", "reader"))

few <- d[1:45, ]
firth <- logistf(vote ~ school + age + reader, few, control = logistf.control(maxit = 200))
out$firth <- rbind(coef(firth), firth$ci.lower, firth$ci.upper, firth$prob)
out$firth_terms <- t(drop1(firth, data = few))

cat("{\n", paste0('"', names(out), '": [', sapply(out, function(x) toString(signif(c(x), 7))), "]",
  collapse = ",\n"), "\n}\n", sep = "")
