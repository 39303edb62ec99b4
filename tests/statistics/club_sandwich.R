# Writes club_sandwich.json, given grunfeld.csv: statsmodels' copy of Grunfeld's investment data.
library(clubSandwich)
d <- read.csv("grunfeld.csv")
d$w <- sqrt(d$capital)
d$count <- round(d$invest)
d$high <- as.numeric(d$invest > 0.12 * d$value)
d$share <- round(40 * pmin(d$invest / d$value, 1)) / 40
d$trials <- 40 * (1 + d$year %% 3)
d$a <- log(d$value)
d$b <- log(d$capital)
d$era <- (d$year - 1935) %/% 4
tight <- glm.control(1e-14, 200)
fits <- list(
  plain = lm(invest ~ a + b, d),
  weighted = lm(invest ~ a + b, d, weights = w),
  dummies = lm(invest ~ a + b + firm, d),
  weighted_dummies = lm(invest ~ a + b + firm, d, weights = w),
  poisson = glm(count ~ a + b, poisson, d, control = tight),
  weighted_poisson = glm(count ~ a + b, poisson, d, weights = w, control = tight),
  poisson_dummies = glm(count ~ a + b + firm, poisson, d, control = tight),
  logistic = glm(high ~ a + b, binomial, d, control = tight),
  probit = glm(share ~ a + b, binomial("probit"), d, weights = trials, control = tight),
  gamma = glm(invest ~ a + b, Gamma("log"), d, control = tight)
)
figures <- function(fit, by) {
  v <- vcovCR(fit, d[[by]], "CR2")
  joint <- Wald_test(fit, constrain_zero(2:3), v, test = "HTZ")
  list(se = unname(sqrt(diag(v))[2:3]), df = coef_test(fit, v, coefs = 2:3)$df_Satt, joint = c(joint$Fstat, joint$df_denom))
}
out <- lapply(fits, function(fit) sapply(c("firm", "year", "era"), figures, fit = fit, simplify = FALSE))
out$two_way <- unname(sqrt(diag(sandwich::vcovCL(fits$plain, ~ firm + year, type = "HC1"))))
writeLines(gsub('("\\w+":\\{"firm"|"two_way")', "\n\\1", jsonlite::toJSON(out, digits = I(10))), "club_sandwich.json")
