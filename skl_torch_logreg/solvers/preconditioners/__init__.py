"""Cheap approximations of the inverse Hessian."""
