"""Check a gradient, fit, and score held-out rows, on the Wisconsin breast cancer data that scikit-learn ships."""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import jaxlogit as jl

X, y = load_breast_cancer(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)

start = jl.Params(coef=np.zeros(X.shape[1]), intercept=0.0)
print(jl.check_gradient(jl.cost, start, X_train, y_train, reference=jl.analytic.gradient), end="\n\n")

fit = jl.fit(X_train, y_train, alpha=1.0)
print(fit, end="\n\n")
print(f"Held-out accuracy: {np.mean(fit.predict(X_test) == y_test):.3f} on {len(y_test)} rows")
