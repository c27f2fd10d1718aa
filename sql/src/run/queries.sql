-- One statement on each line, over the tables a, b and c with the columns id, g, n and s.

-- Subqueries
SELECT id, (SELECT max(n) FROM b), (SELECT n FROM b WHERE id < 0) FROM a
SELECT id, (SELECT count(*) FROM b WHERE b.n < a.n) FROM a
SELECT id, (SELECT count(*) + coalesce(sum(n), 0) FROM b WHERE b.g = a.g AND b.id > 5) FROM a
SELECT id, (SELECT total(n) FROM b WHERE b.g = a.g AND a.s = s HAVING count(*) < 2) FROM a
SELECT id, (SELECT s FROM b WHERE b.g = a.g ORDER BY n DESC, id LIMIT 1 OFFSET 1) FROM a
SELECT id FROM a WHERE n > (SELECT avg(n) FROM a AS other WHERE other.g = a.g)
SELECT id FROM a WHERE EXISTS (SELECT * FROM b WHERE b.n = a.n AND b.id <> a.id)
SELECT id FROM a WHERE NOT EXISTS (SELECT 1 FROM b, c WHERE b.id = c.id AND c.n = a.n) OR g = 1
SELECT id, n IN (SELECT n FROM b), n NOT IN (SELECT n FROM b WHERE n > 3), n IN (SELECT n FROM b WHERE id < 0) FROM a
SELECT id, n IN (SELECT n FROM b WHERE b.g = a.g), n NOT IN (SELECT n FROM b WHERE b.s = a.s) FROM a
SELECT id FROM a WHERE n IN (SELECT id FROM b WHERE g IN (SELECT g FROM c WHERE c.s = b.s))
SELECT id FROM a WHERE EXISTS (SELECT 1 FROM b WHERE EXISTS (SELECT 1 FROM c WHERE c.n = a.n AND c.g = b.g) AND b.id = a.id)
SELECT g, count(*), (SELECT count(*) FROM b WHERE b.g = a.g) FROM a GROUP BY g
SELECT g, sum((SELECT min(n) FROM b WHERE b.s = a.s)) FROM a GROUP BY g HAVING count(*) > (SELECT count(*) FROM c WHERE id < 10)
SELECT (SELECT count(*) FROM b WHERE b.n = a.n) AS twins, count(*) FROM a WHERE twins < 3 GROUP BY twins
SELECT id FROM a ORDER BY (SELECT count(*) FROM b WHERE b.n = a.n), id LIMIT (SELECT count(*) FROM b WHERE g = 1) -- in order
SELECT a.id, b.id FROM a LEFT JOIN b ON b.id = (SELECT min(id) FROM c WHERE c.g = a.g) AND b.n IN (SELECT n FROM c)
SELECT id, (SELECT sum(x) FROM (SELECT n AS x FROM b WHERE b.g = a.g UNION SELECT a.n)) FROM a
SELECT id, (SELECT max(r) FROM (SELECT rank() OVER (ORDER BY n) AS r FROM b WHERE b.g = a.g)) FROM a
SELECT id, (SELECT count(b.id) FROM c LEFT JOIN b ON b.id = c.id AND b.g = a.g WHERE c.s = a.s) FROM a
SELECT CASE WHEN n > (SELECT avg(n) FROM a) THEN id ELSE -id END, EXISTS (SELECT 1 FROM b WHERE id < 0) FROM a

-- Subqueries in FROM, and WITH
SELECT x + 1, count(*) FROM (SELECT g * 2 AS x, * FROM a WHERE n > 0) WHERE s IS NOT NULL GROUP BY 1
SELECT total, count(*) FROM (SELECT g, count(*) AS total FROM a GROUP BY g) GROUP BY total
SELECT * FROM (SELECT id, n FROM a ORDER BY n DESC, id LIMIT 7) AS top JOIN b USING (n)
SELECT a.id, one FROM a LEFT JOIN (SELECT id, 1 AS one FROM b WHERE g = 2) AS some ON some.id = a.id
SELECT c.id, t.s FROM c JOIN (SELECT a.id, b.s FROM a LEFT JOIN b ON b.n = a.n) t ON t.id = c.id
WITH sums AS (SELECT g, sum(n) AS total FROM a GROUP BY g) SELECT g FROM sums WHERE total = (SELECT max(total) FROM sums)
WITH x (k) AS (SELECT id FROM a WHERE g = 1), y AS (SELECT k + 1 AS k FROM x) SELECT * FROM x, y WHERE x.k < y.k
WITH a AS (SELECT 7 AS id) SELECT id FROM a
SELECT id, (WITH same AS (SELECT n FROM b WHERE b.g = a.g) SELECT count(*) FROM same WHERE n < (SELECT max(n) FROM same)) FROM a
WITH RECURSIVE r (x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM r WHERE x < 50) SELECT x, s FROM r LEFT JOIN a ON id = x
WITH RECURSIVE r (x) AS (VALUES (1) UNION ALL SELECT x * 2 FROM r) SELECT x FROM r LIMIT 10 -- in order
WITH RECURSIVE r (x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM r LIMIT 5) SELECT sum(x) FROM r
WITH RECURSIVE reach (id) AS (SELECT id FROM a WHERE g = 1 UNION SELECT n FROM reach JOIN a USING (id)) SELECT * FROM reach
SELECT id, (WITH RECURSIVE r (x) AS (SELECT 0 UNION ALL SELECT x + 1 FROM r WHERE x < a.g) SELECT sum(x) FROM r) FROM a

-- Set operations
SELECT g, s FROM a UNION SELECT g, s FROM b ORDER BY 2 DESC, g -- in order
SELECT n FROM a INTERSECT SELECT n FROM b UNION ALL SELECT g FROM c EXCEPT SELECT 2 UNION ALL SELECT g FROM a
SELECT n AS x FROM a EXCEPT SELECT id FROM b ORDER BY x LIMIT 3 OFFSET 1 -- in order
VALUES (1, 'a'), (2, NULL) UNION ALL SELECT id, s FROM a
SELECT column2 FROM (VALUES (1, 2), (3, 4)) WHERE column1 IN (VALUES (3))

-- Joins
SELECT a.id, b.id FROM a RIGHT JOIN b ON a.n = b.n AND a.g = 1 AND b.g < 3
SELECT a.id, b.id FROM a FULL JOIN b ON a.n < b.g WHERE a.id IS NULL OR a.id < 9
SELECT * FROM a FULL OUTER JOIN b USING (id) FULL JOIN c USING (id)
SELECT a.id, b.id, c.id FROM a JOIN b ON a.n = b.n AND b.g = 1 RIGHT JOIN c ON c.g = a.g WHERE c.n > 2
SELECT a.id, b.id, c.id FROM (a RIGHT JOIN b ON a.id = b.n) LEFT JOIN c ON c.id = a.id JOIN a AS d ON d.id = b.id AND d.g > 0
SELECT a.id, b.id, c.id FROM a LEFT JOIN b ON a.n = b.n, c WHERE c.id = coalesce(b.id, 9)
SELECT a.id, b.id FROM a, b WHERE (a.id = b.id AND a.g = 1 AND b.n > 3) OR (a.id = b.id AND a.g = 2)
SELECT a.id, b.id FROM a, b WHERE (a.s = 's1' AND b.s = 's2') OR (a.s = 's2' AND b.g = 1)

-- Windows and aggregates
SELECT id, row_number() OVER (ORDER BY n, id), rank() OVER w, dense_rank() OVER w, percent_rank() OVER w, cume_dist() OVER w FROM a WINDOW w AS (PARTITION BY g ORDER BY n DESC)
SELECT id, ntile(3) OVER w, ntile(100) OVER w, lag(n) OVER w, lead(n, 2, -1) OVER w, first_value(s) OVER w, nth_value(s, 2) OVER w FROM a WINDOW w AS (PARTITION BY g ORDER BY id)
SELECT id, sum(n) OVER (), sum(n) OVER (ORDER BY g), group_concat(s, '-') OVER (p ORDER BY id ROWS 2 PRECEDING) FROM a WINDOW p AS (PARTITION BY g)
SELECT g, sum(n), sum(sum(n)) OVER (ORDER BY g), rank() OVER (ORDER BY count(*)) FROM a GROUP BY g HAVING g IS NOT NULL
SELECT id FROM (SELECT id, row_number() OVER (PARTITION BY g ORDER BY n DESC, id) AS place FROM a) WHERE place <= 2
SELECT DISTINCT g, count(*) FILTER (WHERE n > 3) OVER (PARTITION BY g) FROM a ORDER BY 1 -- in order
SELECT count(*) FILTER (WHERE g = 1), sum(n) FILTER (WHERE s > 's3'), count(DISTINCT s) FILTER (WHERE n < 9) FROM a
SELECT count(*), max(n), total(n) FROM a WHERE id < 0

-- Functions
SELECT date('2024-01-31', id || ' months'), datetime('2024-02-29T10:20:30.5+02:00', n || ' years', 'floor', 'subsec') FROM a
SELECT datetime(id * 7777777, 'unixepoch', 'start of month', 'weekday ' || g, '-1.5 hours'), time(id * 99999999 + 2451545, 'auto') FROM a
SELECT strftime('%d %e %f %F %G %g %H %I %j %k %l %m %M %p %P %R %s %S %T %u %U %V %w %W %Y %%', id * 31234567, 'unixepoch') FROM a
SELECT julianday('2024-05-06 12:30'), unixepoch('1969-12-31'), date(2460000.5), date('2023-02-31', '+0 days'), date('x'), time('10:20')
SELECT printf('%5d|%-6s|%08.2f|%+,d|%x|%.1s|%e|%%', n, s, id * 1.25, id * 12345, id, s, id * 10.0), quote(s), quote(n) FROM a
SELECT '{"a":{"b":[1,"x",null]}}' -> 'a' -> 'b' ->> g, '{"a":"t"}' -> '$.a', json_extract('[[1,2],true]', '$[0][#-1]'), json_extract('[1,2]', '$[1]', '$[5]') FROM a
SELECT json_object('n', n, 's', s, 'in', json_array(g, json('[1]'))), json_type('{"a":1.5}', '$.a'), json_array_length('[1,[2,3]]'), json_valid(s || '') FROM a
SELECT a.id, e.key, e.value, e.type, e.atom, e.fullkey FROM a, json_each(json_array(n, s, json_object('g', g))) AS e WHERE e.key < a.g
SELECT a.id, e.key FROM a LEFT JOIN json_each(json_object('x', json_object('k', g)), '$.x') e ON e.value > 2
