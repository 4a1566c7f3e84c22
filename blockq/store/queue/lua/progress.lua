local record = load_record(id)
if not record then return {stage = finished(id) and 'finished' or known(id) and 'waiting' or 'unknown', partition = PARTITION} end
local held = record.partition == PARTITION and call('HEXISTS', K.holders, record.block) == 1
return {stage = held and 'running' or 'waiting', partition = record.partition}
