"""The names of a score's forecasts and measures, and the axes of the terms that they are made from."""

FORECASTS = ("model", "persistence", "climatology", "damped_persistence")

BY_FORECAST = ("field", "lead", "forecast", "region")
_OF_MODEL = ("field", "lead", "region")

# The measures that a score may hold, with their meaning.
MEASURES = {
    "rmse": "root mean square error of the ensemble mean",
    "mae": "mean absolute error of the ensemble mean",
    "bias": "mean error",
    "acc": "anomaly correlation",
    "pearson": "spatial correlation",
    "ssim": "structural similarity",
    "crps": "fair CRPS",
    "empirical_crps": "empirical CRPS",
    "spread": "ensemble spread, corrected for the ensemble's size",
    "spread_skill": "ratio of spread to RMSE",
    "rank_histogram": "share of the sea in which the truth has each rank",
    "rank_deviation": "RankDev: the rank histogram's distance from flat",
    "calibration_error": "CalibErr: mean error in the coverage of central intervals",
    "tendency_error": "error in the change of the mean anomaly, in the truth's standard deviations",
    "geostrophy_error": "error in the correlation of surface currents with the sea's slope",
    "variability_error": "log ratio of the members' spatial standard deviation to the truth's",
    "spectrum": "zonal power spectrum of anomalies",
    "nino34": "Nino 3.4 skill",
}

# The axes of the terms that one start contributes.
AXES = {
    **dict.fromkeys(["square_error", "bias", "mae", "variance", "empirical_crps", "crps"], BY_FORECAST),
    **dict.fromkeys(["acc", "pearson", "ssim", "tendency_error"], BY_FORECAST),
    **dict.fromkeys(["rank_deviation", "calibration_error", "variability_error"], _OF_MODEL),
    "rank_histogram": (*_OF_MODEL, "rank"),
    "spectrum": ("field", "lead", "of", "wavenumber"),
    "geostrophy_error": ("lead", "forecast", "region"),
    **dict.fromkeys(["nino_error", "nino34_crps"], ("lead", "forecast")),
    **dict.fromkeys(["nino_observed", "lead_days"], ("lead",)),
}
