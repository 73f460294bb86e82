"""Results for people and for CI systems: HTML, plots, JUnit and Markdown."""
