-- A letter for each request: done, failed, waiting or unknown. And whether the workers have taken
-- all the work there is.
local letters = {}
for index = 1, number() do
  local id, out = arg(), key()
  if finished(out) then
    local fields = call('XRANGE', out, RESULT, RESULT)[1][2]
    letters[index] = 'f'
    for at = 1, #fields, 2 do
      if fields[at] == 'status' and fields[at + 1] == 'done' then letters[index] = 'd' end
    end
  else
    letters[index] = known(id, out) and 'w' or 'u'
  end
end
local untaken = call('ZCARD', K.lanes)
for _, inbox in ipairs(INBOX) do untaken = untaken + call('XLEN', inbox) end
return {table.concat(letters), untaken == 0 and 1 or 0}
