# Rscript nlmixr2.R MODEL DATA.csv THREADS
# Prints the seconds for a FOCEI fit with standard errors, its compilation included, then nlmixr2's own -2 log L and
# its estimates on the natural scale.
suppressMessages(library(nlmixr2))
given <- commandArgs(TRUE)

oral1 <- function() {
  ini({ tcl <- log(3); tv <- log(30); tka <- log(1); a <- 0.1; b <- 0.2; ecl ~ 0.1; ev ~ 0.1; eka ~ 0.1 })
  model({
    cl <- exp(tcl + ecl) * (WT / 70)^0.75
    v <- exp(tv + ev) * WT / 70
    ka <- exp(tka + eka)
    linCmt() ~ add(a) + prop(b)
  })
}

oral2 <- function() {
  ini({
    tcl <- log(5); tv <- log(40); tq <- log(4); tvp <- log(60); tka <- log(1); s <- 0.3
    ecl ~ 0.1; ev ~ 0.1; eqq ~ 0.1; evp ~ 0.1; eka ~ 0.1
  })
  model({
    cl <- exp(tcl + ecl) * (WT / 70)^0.75
    v <- exp(tv + ev) * WT / 70
    q <- exp(tq + eqq)
    vp <- exp(tvp + evp)
    ka <- exp(tka + eka)
    linCmt() ~ lnorm(s)
  })
}

saturable <- function() {
  ini({
    tvmax <- log(8); tkm <- log(1.5); tv <- log(30); tka <- log(1); a <- 0.1; b <- 0.2
    evmax ~ 0.1; ev ~ 0.1; eka ~ 0.1
  })
  model({
    vmax <- exp(tvmax + evmax)
    km <- exp(tkm)
    v <- exp(tv + ev)
    ka <- exp(tka + eka)
    cp <- central / v
    d/dt(depot) <- -ka * depot
    d/dt(central) <- ka * depot - vmax * cp / (km + cp)
    cp ~ add(a) + prop(b)
  })
}

rxode2::setRxThreads(as.integer(given[3]))
began <- proc.time()[["elapsed"]]
fit <- suppressMessages(nlmixr2(get(given[1]), read.csv(given[2]), "focei", foceiControl(print = 0, calcTables = FALSE)))
took <- proc.time()[["elapsed"]] - began
theta <- ifelse(startsWith(names(fit$theta), "t"), exp(fit$theta), fit$theta)
cat("\n", sprintf("%.10g", c(took, -2 * as.numeric(logLik(fit)), theta, sqrt(diag(fit$omega)))), "\n")
