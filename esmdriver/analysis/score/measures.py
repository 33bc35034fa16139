"""The names of a score's baselines and measures, and the axes of the terms that they are made from."""

import numpy as np

BASELINES = ("persistence", "climatology", "damped_persistence")
ONLY_MODEL = "model"  # The name of the forecast, where only one model is scored.
COVERAGES = np.arange(1, 10) / 10  # Of the central intervals that are checked.

# The measures that a score may hold, with their meaning.
MEASURES = {
    "rmse": "root mean square error of the ensemble mean",
    "member_rmse": "root mean square error of single members",
    "mae": "mean absolute error of the ensemble mean",
    "bias": "mean error",
    "acc": "anomaly correlation",
    "pearson": "spatial correlation",
    "correlation": "correlation of the ensemble mean's anomaly with the truth's, over starts",
    "ssim": "structural similarity",
    "crps": "fair CRPS",
    "empirical_crps": "empirical CRPS",
    "spread": "ensemble spread, corrected for the ensemble's size",
    "spread_skill": "ratio of spread to RMSE",
    "rank_histogram": "share of the sea in which the truth has each rank",
    "rank_deviation": "RankDev: the rank histogram's distance from flat",
    "coverage": "share of the sea in which a central interval of the members holds the truth",
    "calibration_error": "CalibErr: mean error in the coverage of central intervals",
    "tendency_error": "error in the change of the mean anomaly, in the truth's standard deviations",
    "geostrophy_error": "error in the correlation of surface currents with the sea's slope",
    "variability_error": "log ratio of the members' spatial standard deviation to the truth's",
    "spectrum": "zonal power spectrum of anomalies",
    "nino34": "Nino 3.4 skill",
    "overall": "normalised mean over all fields",
    "maps": "map",
    "plumes": "index",
}
ONLY_OF_INDICES = {"correlation", "plumes"}
ONLY_OF_MAPS = {"acc", "pearson", "ssim", "spectrum", "nino34", "overall", "maps"}
ONLY_OF_MAPS |= {"tendency_error", "geostrophy_error", "variability_error"}
NEED_RANKS = {"rank_histogram", "rank_deviation", "coverage", "calibration_error"}
NEED_ANOMALIES = ONLY_OF_INDICES | ONLY_OF_MAPS - {"pearson", "ssim"}

# The axis `forecast` has the models and then the baselines. The axis `model` has the models alone.
BY_FORECAST = ("field", "lead", "forecast", "region")
_BY_MODEL = ("field", "lead", "model", "region")
_OF_TRUTH = ("field", "lead", "region")
_MAPPED = ("map_field", "map_lead")

# The axes of the terms that one start contributes.
AXES = {
    **dict.fromkeys(["square_error", "member_square_error", "bias", "mae", "variance"], BY_FORECAST),
    **dict.fromkeys(["empirical_crps", "crps", "acc", "pearson", "ssim", "tendency_error"], BY_FORECAST),
    **dict.fromkeys(["rank_deviation", "calibration_error", "variability_error"], _BY_MODEL),
    **dict.fromkeys(["truth", "truth_anomaly", "truth_square_anomaly", "truth_deviation"], _OF_TRUTH),
    "rank_histogram": (*_BY_MODEL, "rank"),
    "coverage": (*_BY_MODEL, "nominal_coverage"),
    "spectrum": ("field", "lead", "model", "of", "wavenumber"),
    "members": ("field", "lead", "model", "member"),
    "geostrophy_error": ("lead", "forecast", "region"),
    **dict.fromkeys(["nino_error", "nino34_crps"], ("lead", "forecast")),
    **dict.fromkeys(["nino_observed", "lead_days", "middle_days"], ("lead",)),
    "mapped": (*_MAPPED, "forecast", "region"),  # The squared errors of the records that have maps.
    **dict.fromkeys(["square_error_map", "bias_map", "variance_map", "mean_map"], (*_MAPPED, "model", "cell")),
    "member_map": (*_MAPPED, "model", "map_member", "cell"),
    **dict.fromkeys(["truth_map", "climatology_map"], (*_MAPPED, "cell")),
}
