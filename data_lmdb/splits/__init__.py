"""Choose structures: at random, by group, by a filter, or by the marks that they carry."""
