"""Reading a decoder's update. A prefix's states do not depend on what follows it, so records are grown token
by token, and each step is tested against the gradients' spans (DAGER: Petrov et al., 2024).
"""
