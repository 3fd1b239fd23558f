"""From files and Hub datasets to tokenised examples."""
