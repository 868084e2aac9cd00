-- Prefix of a script that must not run if the channel was declared with another definition.
-- In that case the script returns a description of the existing channel.
-- KEYS: metadata hash, ...   ARGV: name, format, kind, partitions (0 if unordered), ...

local metadata = KEYS[1]
local name, format, kind, partitions = unpack(ARGV, 1, 4)

local stored_format, stored_kind, stored_partitions =
  unpack(call('HMGET', metadata, 'format', 'kind', 'partitions'))
if stored_format and stored_format ~= format then
  raise_error('FORMAT', '"' .. name .. '" is stored in format ' .. stored_format)
elseif stored_format and (stored_kind ~= kind or stored_partitions ~= partitions) then
  if stored_partitions == '0' then return 'an unordered ' .. stored_kind end
  return 'an ordered ' .. stored_kind .. ' with ' .. stored_partitions .. ' partitions'
end
