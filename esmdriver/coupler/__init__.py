"""Brings each model the fields that it imports: from sources, through edits, or from other models.

A field travels from a source to a model in these steps:

1. `reader`: a `Reader` opens the source, and finds the field in it or in its fallback.
2. `source_field`: a `SourceField` loads or derives each record, on the source's grid.
3. `source_editor`: an `editor` applies the namelist's `edits` to the record. `quantities` says which fields an edit
   changes, and `amounts` and `resampled` bring in the other data that it reads.
4. `esmdriver.timerule`, or `monthly` for monthly means, joins the records into the mean or instant that is asked for.
5. `regridded_field`: a `RegriddedField` moves that to the model's grid and levels, with a `remapping`.
6. `links`: a `SourceLink` converts it to the model's units, and stacks the intervals of one step.
7. `exchange`: the `Coupler` does all this ahead of the model, on threads, and hands over the step's inputs.

A replacement that is finer than the source is put in later, so that it loses nothing: after step 4 if it is finer in
time, and after step 5 if it is finer in space.

A field from another model is an `exported_field`, and takes steps 4 to 7 through a `ModelLink`. A `model_editor` edits
it on the way, and `state_editor` uses one on the fields of a model's `state`. `wiring` matches each import to its
provider, and `initial` reads initial states through the same steps. The rest guards the result: `effects` measures what
edits do, `sea_range` limits them, `used_records` and `records_read` notice changed records, and `old_meaning` refuses
to continue a run whose edits once meant something else.
"""
