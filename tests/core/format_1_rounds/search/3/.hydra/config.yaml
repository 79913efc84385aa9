x: 2.195254015709299
seed: 100
data: ${oc.env:DATA,none}
