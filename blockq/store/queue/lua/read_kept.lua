local tenant = call('HGET', job.ledger, 'tenant')
if not tenant then return {} end
local found = {}
local function add(name, value)
  if value then found[#found + 1], found[#found + 2] = name, value end
end
for _, name in ipairs(call('HKEYS', job.ledger)) do
  if name ~= 'in_flight' then add(name, call('HGET', job.ledger, name)) end
end
add('tenant_stored', call('HGET', job.usage, 'stored:' .. tenant))
add('tenant_staged', call('HGET', job.usage, 'staged:' .. tenant))
add('quota', call('HGET', job.usage, 'quota'))
return found
