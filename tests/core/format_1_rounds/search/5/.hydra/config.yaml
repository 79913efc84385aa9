x: 2.4110535042865755
seed: 100
data: ${oc.env:DATA,none}
