"""The function that a fit minimises, its tolerance and its result. Nothing here reads X."""
