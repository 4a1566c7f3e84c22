local SWEPT, TOTAL = 16, ''  -- charges at a time; the field of an account that holds their sum
if even_when_full then write_even_when_full() end
local function run(command) return call(command.name, command.key, unpack(command.arguments)) end
if tonumber(run(check) or -1) ~= expected then return 'unexpected' end

local now = now_ms()
local function charged(id) return tonumber(call('HGET', account.sizes, id) or 0) end
local function charge(id, size, ms)
  call('HINCRBY', account.sizes, TOTAL, whole(size - charged(id)))
  if size > 0 then
    call('HSET', account.sizes, id, whole(size))
    call('ZADD', account.ends, whole(now + ms), id)
  else
    call('HDEL', account.sizes, id)
    call('ZREM', account.ends, id)
  end
end
local function is_over()
  local growth = 0
  for _, each in ipairs(charges) do growth = growth + each.size - charged(each.id) end
  return limit > 0 and growth > 0 and charged(TOTAL) + growth > limit
end
local function close_account()
  if call('EXISTS', account.ends) == 0 then call('DEL', account.sizes) end
  for _, key in pairs(account) do call('PEXPIRE', key, whole(longest_ms)) end
end

-- What has expired is still charged, since nobody was there to subtract it.
repeat
  local expired = call('ZRANGEBYSCORE', account.ends, '-inf', whole(now), 'LIMIT', 0, SWEPT)
  for _, id in ipairs(expired) do charge(id, 0) end
until not (expired[1] and is_over())
if is_over() then return 'over' end
for _, each in ipairs(charges) do charge(each.id, each.size, each.seconds * 1000) end
for _, command in ipairs(commands) do run(command) end

-- A file's content, and its charge, last as long as its record, or as long as a batch reads it.
for _, file in ipairs(files) do
  local left = call('PTTL', file.record)
  if call('EXISTS', file.readers) == 1 then
    call('PERSIST', file.content)
    left = longest_ms
  elseif left > 0 then
    call('PEXPIRE', file.content, whole(left))
  else
    call('UNLINK', file.content)
  end
  charge(file.id, left > 0 and charged(file.id) or 0, left)
end
close_account()
return 'done'
