"""A summary's notes, and its rendering as text, HTML, LaTeX and labelled DataFrames."""
