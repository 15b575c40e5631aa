"""Works out, from folders and CSV files, the class and the split of each image file."""
