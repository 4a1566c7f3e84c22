local function write(pool, id, record, expires_at, most_bytes, evict)
  -- A foreground response has been made already, so a full Redis takes it too: its pool is bounded.
  if evict or record == '' then write_even_when_full() end
  call('HSETNX', pool.records, '', '0')  -- a full Redis refuses here, before anything has changed

  local size = tonumber(call('HGET', pool.records, ''))
  local function remove(response)
    size = size - call('HSTRLEN', pool.records, response)
    call('HDEL', pool.records, response)
    call('ZREM', pool.expiries, response)
  end

  remove(id)
  for _, expired in ipairs(call('ZRANGEBYSCORE', pool.expiries, '-inf', whole(now_ms() / 1000), 'LIMIT', '0', '256')) do
    remove(expired)
  end
  while evict and #record <= most_bytes and size + #record > most_bytes and record ~= '' do
    local oldest = call('ZRANGE', pool.expiries, '0', '0')[1]
    if not oldest then break end
    remove(oldest)
  end

  local fits = record ~= '' and size + #record <= most_bytes
  if fits then
    size = size + #record
    call('HSET', pool.records, id, record)
    call('ZADD', pool.expiries, whole(expires_at), id)
  end
  local last = call('ZRANGE', pool.expiries, '-1', '-1', 'WITHSCORES')[2]
  call('HSET', pool.records, '', whole(size))
  for _, key in ipairs({pool.records, pool.expiries}) do
    if last then call('EXPIREAT', key, whole(tonumber(last))) else call('DEL', key) end
  end
  return fits
end

local fitted = {}
for index, each in ipairs(writes) do
  fitted[index] = write(each.pool, each.id, each.record, each.expires_at, each.most_bytes, each.evict)
end
return fitted
