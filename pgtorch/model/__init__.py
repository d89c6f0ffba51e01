"""The MDP, the forms that its input comes in, policies, and the checks on both."""
