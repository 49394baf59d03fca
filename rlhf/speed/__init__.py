"""Speed tricks, none of which changes what is computed. Internal; a student can skip them."""
