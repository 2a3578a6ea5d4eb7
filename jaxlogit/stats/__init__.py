"""Statistics: each function fits, and then says how sure the fit is."""
