"""The framework-independent implementation of `init_`.

`initialization.initialize_model` runs these stages:

1. `selection` and `preserved_parameters` decide which parameters keep their values.
2. `rules` adds the steps for each block to a `plan`, with the settings of `config`.
3. `trained_weights` rejects a plan that would overwrite trained matrices.
4. `staged_parameters` samples the new values, and `calibration` scales them on the input batch.
5. `acceptance` diagnoses the model with the staged values, and `transaction` commits them.
"""
