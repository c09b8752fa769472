# Reads the sizes and the rows, prints their network, and then a bootstrap for each further line.
suppressMessages(library(glmnet))
input <- file("stdin", "r")
size <- scan(input, n = 3, quiet = TRUE)
data <- matrix(scan(input, n = size[1] * size[2], quiet = TRUE), size[1], byrow = TRUE)
network <- function(x) {
  each <- sapply(seq_len(ncol(x)), function(i) {
    path <- glmnet(x[, -i], x[, i], family = "binomial")
    ebic <- deviance(path) + path$df * (log(nrow(x)) + 0.5 * log(ncol(x) - 1))
    append(path$beta[, which.min(ebic)], 0, i - 1)
  })
  (each != 0 & t(each) != 0) * (each + t(each)) / 8
}
cat(network(data), "\n")
while (length(scan(input, n = 1, quiet = TRUE))) {
  total <- 0
  for (k in seq_len(size[3])) total <- total + network(data[sample(size[1], replace = TRUE), ])
  cat(total / size[3], "\n")
}
