x: 2
seed: 0
data: ${oc.env:DATA,none}
