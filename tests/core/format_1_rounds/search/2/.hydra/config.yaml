x: 2.4110535042865755
seed: 0
data: ${oc.env:DATA,none}
