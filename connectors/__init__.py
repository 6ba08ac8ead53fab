"""What other engines load to use kvratchet. They are written on its public calls alone."""
