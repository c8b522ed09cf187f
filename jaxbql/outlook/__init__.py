"""What a model says of subjects: predictions, simulations, conditional distributions and forecasts."""
