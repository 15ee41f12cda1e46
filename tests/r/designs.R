# Writes R's results for the tests of summarize, which do not need R themselves.
# Usage: python tests/r/election.py | Rscript tests/r/designs.R > tests/r/designs.json
options(warn = -1)
suppressPackageStartupMessages({
  library(sandwich); library(survey); library(nnet); library(ordinal)
})
voters <- read.csv(file("stdin"), stringsAsFactors = TRUE)
voters$party <- factor(voters$party, c("democrat", "independent", "republican"), ordered = TRUE)
control <- glm.control(epsilon = 1e-14, maxit = 100)
results <- list()
get_std_err <- function(covariance) sqrt(diag(covariance))
make_design <- function(ids, ...) svydesign(ids, weights = ~weight, data = voters, ...)
design <- make_design(~place, strata = ~region, nest = TRUE)

# Rounded sampling weights
rounded <- svydesign(~1, weights = ~ round(weight), data = voters)
fit <- svyglm(vote ~ school + age, rounded, family = quasibinomial, control = control)
results$rounded_weights <- t(coef(summary(fit)))

# A subpopulation without the reference level
designs <- list(
  weights = make_design(~1), strata = make_design(~1, strata = ~region),
  clusters = make_design(~place), both = design
)
for (name in names(designs)) {
  subpopulation <- subset(designs[[name]], school != "basic" & age > 60)
  fit <- svyglm(vote ~ school + income, subpopulation, family = quasibinomial, control = control)
  results[[paste0("subpopulation_", name)]] <- t(cbind(coef(summary(fit)), confint(fit)))
}

# Ordinal models. R lists svyolr's thresholds last, and clm's first.
# svyolr differentiates numerically, and its default step size gives only three digits.
optimizer <- list(reltol = 1e-15, maxit = 1000, ndeps = rep(1e-6, 5))
fit <- svyolr(party ~ school + age, design, control = optimizer)
results$ordinal_survey <- get_std_err(vcov(fit))[c(4, 5, 1, 2, 3)]
results$ordinal_survey_df <- fit$df.residual
fit <- clm(party ~ school + age, data = voters, control = list(gradTol = 1e-10))
results$ordinal_two_way <- get_std_err(vcovCL(fit, voters[c("place", "age")], type = "HC1"))
results$ordinal_drop1 <- t(drop1(fit, test = "Chisq")[-1, c(3, 1, 4)])

# Multinomial models. Neither survey nor sandwich has methods for multinom, so these supply them.
estfun.multinom <- function(x, ...) {
  features <- model.matrix(~ school + age, voters)
  do.call(cbind, lapply(2:3, function(k) features * x$residuals[, k] * c(x$weights)))
}
bread.multinom <- function(x, ...) vcov(x) * nrow(voters)
fit_multinomial <- function(weights) {
  voters$row_weight <- weights
  multinom(party ~ school + age, voters, row_weight,
    reltol = 1e-15, maxit = 1000, Hess = TRUE, trace = FALSE
  )
}
fit <- fit_multinomial(1)
results$multinomial_two_way <- get_std_err(vcovCL(fit, voters[c("place", "age")], type = "HC1"))
fit <- fit_multinomial(voters$weight / mean(voters$weight))
influence <- estfun(fit) %*% vcov(fit)
results$multinomial_survey <- get_std_err(
  svyrecvar(influence, design$cluster, design$strata, design$fpc)
)

fit <- glm(vote ~ school + age + reader, binomial, voters, control = control)
results$binary_drop1 <- t(drop1(fit, test = "LRT")[-1, c(4, 1, 5)])

values <- sapply(results, function(x) toString(signif(c(x), 7)))
cat("{\n", paste0('"', names(results), '": [', values, "]", collapse = ",\n"), "\n}\n", sep = "")
