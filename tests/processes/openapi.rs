//! Holds the running server to its own `/openapi.json`.

use serde_json::Value;

use crate::{
    access::secured,
    cluster::Daemon,
    support::{column, items, json_lines},
};

struct Api<'a> {
    node: &'a Daemon,
    bearer: String,
    document: Value,
}

impl Api<'_> {
    /// Stricter than JSON Schema in that every field must be described.
    fn fits(&self, value: &Value, schema: &Value) -> bool {
        if let Some(reference) = schema["$ref"].as_str() {
            return self.fits(value, self.document.pointer(&reference[1..]).unwrap());
        }
        if let Some(choices) = schema["oneOf"].as_array() {
            return choices.iter().any(|choice| self.fits(value, choice));
        }
        let is = |kind: &str| schema["type"] == kind || list(&schema["type"]).any(|it| it == kind);
        match value {
            Value::Null => is("null"),
            Value::Bool(_) => is("boolean"),
            Value::String(_) => is("string"),
            Value::Number(number) => is("number") || (is("integer") && number.is_u64()),
            Value::Array(items) => {
                is("array") && items.iter().all(|it| self.fits(it, &schema["items"]))
            }
            Value::Object(_) if schema["properties"].is_null() => is("object"),
            Value::Object(fields) => {
                fields.iter().all(|(name, field)| self.fits(field, &schema["properties"][name]))
                    && list(&schema["required"])
                        .all(|name| fields.contains_key(name.as_str().unwrap()))
            }
        }
    }

    /// Sends the operation with its required parameters and `more`, checks the answer against its
    /// description, and gives its status.
    fn call(&self, (path, method): (&str, &str), more: &str, headers: &[(&str, &str)]) -> u16 {
        let operation = &self.document["paths"][path][method];
        let is_required = |it: &&Value| it["in"] == "query" && it["required"] == true;
        let query: String = list(&operation["parameters"]).filter(is_required).map(given).collect();
        let url =
            format!("{}?{query}{more}", path.replace("{table}", "default").replace("{key}", "a/b"));
        let content = &operation["requestBody"]["content"];
        let body = match &content["application/json"]["example"] {
            Value::Null => content["text/plain"]["example"].as_str().unwrap_or("").to_owned(),
            example => example.to_string(),
        };
        let reply = self.node.request(&method.to_uppercase(), &url, headers, body.as_bytes());

        let (status, format) =
            (reply.status().as_u16(), reply.body().mime_type().unwrap().to_owned());
        let schema = &operation["responses"][status.to_string()]["content"][&format]["schema"];
        assert!(schema.is_object(), "{method} {url}: {status} as {format} is not described");
        let values = match (&*format, reply.into_body()) {
            ("application/json", body) => {
                vec![serde_json::from_reader(body.into_reader()).unwrap()]
            }
            ("application/x-ndjson", mut body) => json_lines(&body.read_to_vec().unwrap()),
            _ => Vec::new(),
        };
        values
            .iter()
            .for_each(|value| assert!(self.fits(value, schema), "{method} {url}: {value}"));
        status
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// A query parameter with its example, or with some value of its type.
fn given(parameter: &Value) -> String {
    let example = parameter["example"].as_str().or(parameter["schema"]["default"].as_str());
    let other = if parameter["schema"]["type"] == "boolean" { "false" } else { "1" };
    let value: String =
        example.unwrap_or(other).bytes().map(|byte| format!("%{byte:02x}")).collect();
    format!("{}={value}&", parameter["name"].as_str().unwrap())
}

#[test]
fn every_operation_and_parameter_answers_as_it_is_described() {
    let (cluster, _secret) = secured(2, &["--zone=z"]);
    let node = &cluster.nodes[0];
    node.import(&items(3));
    let token = node.kruh(&["token", "create", "--role", "write"]).text();
    let bearer = format!("Bearer {}", token.trim());
    let document = node.http("GET", "/openapi.json", &[("Authorization", &bearer)], b"").body;
    let api = Api { node, bearer, document: serde_json::from_slice(&document).unwrap() };
    let (allowed, mut count) = ([("Authorization", &*api.bearer)], 0);
    assert!(!api.fits(&"a text".into(), &api.document["components"]["schemas"]["Status"]));

    let cursor = column(&node.json(&["range", "--by", "score"]), "cursor").remove(0);
    let by_cursor = format!("by=score&cursor={cursor}");
    for (path, methods) in api.document["paths"].as_object().unwrap() {
        for (method, operation) in methods.as_object().unwrap() {
            node.kruh(&["put", "a/b", "2", "--ttl", "1h"]).expect(0);
            let route = (&**path, &**method);
            let is_optional = |it: &&Value| it["in"] == "query" && it["required"] != true;
            for more in
                list(&operation["parameters"]).filter(is_optional).map(given).chain([String::new()])
            {
                let more = if more.starts_with("cursor=") { by_cursor.clone() } else { more };
                assert_eq!(api.call(route, &more, &allowed), 200, "{route:?} {more}");
            }
            assert_eq!(
                api.call(route, "", &[]) == 401,
                operation["security"].is_array(),
                "{route:?}"
            );
            assert_eq!(
                api.call(route, "unknown=1", &allowed) == 400,
                path.starts_with("/v1/"),
                "{route:?}"
            );
            count += 1;
        }
    }
    assert_eq!(count, 20);
    let key = "/v1/tables/{table}/keys/{key}";
    assert_eq!(api.call((key, "put"), "", &[allowed[0], ("If-Match", "\"9.9.9\"")]), 412);
    assert_eq!(api.call((key, "get"), "", &[allowed[0], ("If-Match", "\"9.9.9\"")]), 412);
    assert_eq!(api.call((key, "put"), "", &[allowed[0], ("Content-Encoding", "gzip")]), 415);
    api.call((key, "delete"), "", &allowed);
    assert_eq!(api.call((key, "get"), "", &allowed), 404);
}
