"""The simulated team of `seamline demo --console`. Its people and providers are made up; its proxy is real."""
