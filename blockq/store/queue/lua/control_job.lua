if not call('ZSCORE', keys.open, id) then return false end
write_even_when_full()
local field = id .. ':' .. part
if value == '' then call('HDEL', keys.records, field) else call('HSET', keys.records, field, value) end
return true
