"""Link prediction at query time: ranked answers, their supporting paths, explanations and link discovery."""
