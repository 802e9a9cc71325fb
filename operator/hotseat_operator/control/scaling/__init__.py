"""What `spec.autoscaling` adds to a model's reconcile.

`scaler` has the count from the `autoscaler`, and sizes a model at zero through `idle_sizings`.
"""
