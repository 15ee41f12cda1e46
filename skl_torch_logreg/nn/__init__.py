"""The torch modules, and the skorch net that trains them."""
