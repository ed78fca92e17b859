"""What every output for people shares: offline HTML pages, CSV, and files that appear whole."""
