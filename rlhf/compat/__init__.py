"""What only programs written against earlier releases need. Today's scripts never load it."""
