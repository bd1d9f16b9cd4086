"""How sure a prediction is: Monte Carlo samples, and their calibration on held-out rows."""

from graphdrop.uncertainty.classification import Classification as Classification
from graphdrop.uncertainty.classification import calibration_error as calibration_error
from graphdrop.uncertainty.classification import entropy as entropy
from graphdrop.uncertainty.classification import mutual_information as mutual_information
from graphdrop.uncertainty.monte_carlo import Prediction as Prediction
from graphdrop.uncertainty.regression import Regression as Regression
