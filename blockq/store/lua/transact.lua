-- Run the given commands if a first one has the expected reply. Replies 1 if it had.
if number() == 1 then write_even_when_full() end
local function command() return call(arg(), key(), unpack(list())) end
if tostring(command()) ~= arg() then return 0 end
for _ = 1, number() do command() end

-- A file's content lasts as long as its record, or as long as a batch still reads it.
for _ = 1, number() do
  local record_key, content, readers = key(), key(), key()
  local left = call('PTTL', record_key)
  if call('EXISTS', readers) == 1 then
    call('PERSIST', content)
  elseif left > 0 then
    call('PEXPIRE', content, whole(left))
  else
    call('UNLINK', content)
  end
end
return 1
