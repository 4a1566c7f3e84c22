local lines = {}
for _, row in ipairs(rows) do
  if budget <= 0 then break end
  lines[#lines + 1] = call('HGET', held, row) or ''
  budget = budget - #lines[#lines]
end
return lines
