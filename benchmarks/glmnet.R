# Prints the seconds that cv.glmnet takes on the files that many.py has written, or nothing if
# glmnet is not installed.
if (!requireNamespace("glmnet", quietly = TRUE)) quit()

rows <- read.table("rows.txt", col.names = c("label", "fold"))
if (file.exists("X.mtx")) {
  X <- as(Matrix::readMM("X.mtx"), "CsparseMatrix")
} else {
  X <- matrix(readBin("X.bin", numeric(), file.size("X.bin") / 8), nrow = nrow(rows))
}
settings <- list(
  x = X, y = factor(rows$label), foldid = rows$fold, lambda = scan("penalties.txt", quiet = TRUE),
  family = if (length(unique(rows$label)) == 2) "binomial" else "multinomial",
  standardize = FALSE, thresh = 1e-9
)
times <- c()
while (length(times) < 3 && sum(times) < 3) {
  took <- system.time(suppressWarnings(do.call(glmnet::cv.glmnet, settings)))
  times <- c(times, took[["elapsed"]])
}
cat(min(times))
