for _, id in ipairs(ids) do
  local kind, name, tenant = string.match(call('HGET', keys.records, id .. ':place') or '', '^.(%a+)\t(.*)\t(.*)$')
  if kind then
    local member = '\t' .. kind .. '\t' .. call('HGET', keys.records, id .. ':rank') .. '\t' .. id
    call('ZREM', keys.groups, tenant .. member, member)
    call('ZREM', keys.names, name .. '\t' .. tenant .. '\t' .. id)
  end
  call('ZREM', keys.open, id)
  call('ZREM', keys.expiries, id)
  call('HDEL', keys.records, unpack(write_list(parts, function(part) return id .. ':' .. part end)))
end
