# OceanFlow's 30-day forecasts, under OneForecast's atmosphere. Run that model first, from noon of each initial day.
extends: oceanflow-hindcasts.yaml
run: {directory: runs/oceanflow-forecasts, length: 30d}
components:
  atmosphere:
    type: forecast
    path: oneforecast/*.h5
    starts: {from: 2020-01-01T12:00, every: 1d}
    grid: {lat: [90, -88.5]}
