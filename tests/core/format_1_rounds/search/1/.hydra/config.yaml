x: 2.860757465489678
seed: 0
data: ${oc.env:DATA,none}
