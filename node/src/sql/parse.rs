//! From text, through sqlparser's syntax tree, to an [`Expression`].

use kruh_proto::{Error, Scalar, limits};
use sqlparser::{
    ast::{
        self, BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, UnaryOperator,
        Value,
    },
    dialect::SQLiteDialect,
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{Token, TokenWithSpan, Tokenizer},
};

use super::{Expression, Function, Node, Operator};

/// How much of a user's text an error repeats.
const QUOTED_CHARS: usize = 60;
/// Any other word is a name.
const KEYWORDS: [Keyword; 15] = {
    use Keyword::*;
    [AND, OR, NOT, IS, NULL, BETWEEN, IN, LIKE, CASE, WHEN, THEN, ELSE, END, TRUE, FALSE]
};

/// Refuses text that is past a limit. It runs before the parser, which builds a chain of operators
/// without recursion and would overflow the stack when it drops one.
pub(crate) fn check_limits(text: &str) -> Result<(), Error> {
    if text.len() > limits::SQL_BYTES {
        return Err(Error::invalid(format!(
            "an expression has at most {} KiB",
            limits::SQL_BYTES >> 10
        )));
    }
    let (mut depth, mut negations, mut operators) = (0_usize, 0, 0);
    for TokenWithSpan { token, .. } in tokenize(text).unwrap_or_default() {
        let keyword = match &token {
            Token::Whitespace(_) => continue,
            Token::Word(word) => word.keyword,
            _ => Keyword::NoKeyword,
        };
        negations = if keyword == Keyword::NOT { negations + 1 } else { 0 };
        match (token, keyword) {
            (Token::LParen, _) | (_, Keyword::CASE) => depth += 1,
            (Token::RParen, _) | (_, Keyword::END) => depth = depth.saturating_sub(1),
            (Token::Word(_), Keyword::NoKeyword) => {}
            (Token::Comma | Token::Number(..) | Token::SingleQuotedString(_), _) => {}
            _ => operators += 1,
        }
        if depth + negations > limits::SQL_DEPTH {
            return Err(too_deep());
        }
        if operators > limits::SQL_OPERATORS {
            let most = limits::SQL_OPERATORS;
            return Err(Error::invalid(format!(
                "an expression has at most {most} operators and keywords"
            )));
        }
    }
    Ok(())
}

fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>, ParserError> {
    let mut tokens = Tokenizer::new(&SQLiteDialect {}, text).tokenize_with_location()?;
    for token in &mut tokens {
        if let Token::Word(word) = &mut token.token
            && !KEYWORDS.contains(&word.keyword)
        {
            word.keyword = Keyword::NoKeyword;
        }
    }
    Ok(tokens)
}

/// The parser is shown nothing else, since some syntax of other dialects takes it exponential time.
fn is_supported(token: &Token) -> bool {
    use Token::*;
    matches!(token, Word(_) | Number(..) | SingleQuotedString(_) | Whitespace(_))
        || matches!(token, Plus | Minus | Mul | Div | Mod | StringConcat | Comma | LParen | RParen)
        || matches!(token, Eq | DoubleEq | Neq | Lt | LtEq | Gt | GtEq)
}

pub(super) fn parse(text: &str) -> Result<Expression, Error> {
    check_limits(text)?;
    let parse = || {
        // The parser recurses for a bracket, and once more for each precedence inside it.
        let parser = Parser::new(&SQLiteDialect {}).with_recursion_limit(4 * limits::SQL_DEPTH);
        let tokens = tokenize(text)?;
        if let Some(token) = tokens.iter().find(|token| !is_supported(&token.token)) {
            return Err(ParserError::ParserError(unsupported(token).to_string()));
        }
        let mut parser = parser.with_tokens_with_locations(tokens);
        let expr = parser.parse_expr()?;
        match parser.next_token() {
            end if end.token == Token::EOF => Ok(expr),
            more => parser
                .expected("an operator or the end (a name with spaces needs \"quotes\")", more),
        }
    };
    let expr = parse().map_err(|error| match error {
        ParserError::RecursionLimitExceeded => too_deep(),
        ParserError::ParserError(cause) | ParserError::TokenizerError(cause) => Error::invalid(
            format!("cannot parse {}: {}", quote(&text), cut(&cause, 4 * QUOTED_CHARS)),
        ),
    })?;
    let mut compiler = Compiler { columns: Vec::new(), depth: 0 };
    Ok(Expression { root: compiler.node(&expr)?, columns: compiler.columns })
}

struct Compiler {
    columns: Vec<String>,
    depth: usize,
}

impl Compiler {
    fn node(&mut self, mut expr: &Expr) -> Result<Node, Error> {
        while let Expr::Nested(inner) = expr {
            expr = inner;
        }
        // The operands of the deepest allowed level are one further down.
        if self.depth > limits::SQL_DEPTH + 1 {
            return Err(too_deep());
        }
        self.depth += 1;
        let node = self.translate(expr);
        self.depth -= 1;
        node
    }

    fn translate(&mut self, expr: &Expr) -> Result<Node, Error> {
        let negate_if = |negated: &bool, node| {
            if *negated { Node::Call(Function::Not, vec![node]) } else { node }
        };
        Ok(match expr {
            Expr::Identifier(name) => self.column(&name.value)?,
            Expr::Value(value) => {
                Node::Literal(literal(&value.value).ok_or_else(|| unsupported(expr))?)
            }
            Expr::BinaryOp { .. } => self.chain(expr)?,
            Expr::UnaryOp { op: UnaryOperator::Plus, expr } => self.node(expr)?,
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => self.negation(expr)?,
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => {
                self.call(Function::Not, [&**expr])?
            }
            Expr::IsNull(operand) => self.call(Function::IsNull, [&**operand])?,
            Expr::IsNotNull(operand) => {
                negate_if(&true, self.call(Function::IsNull, [&**operand])?)
            }
            Expr::Between { expr, negated, low, high } => {
                negate_if(negated, self.call(Function::Between, [&**expr, low, high])?)
            }
            Expr::In { expr, target: ast::InTarget::List(list), negated, global: false } => {
                negate_if(negated, self.call(Function::In, std::iter::once(&**expr).chain(list))?)
            }
            Expr::Like { negated, any: false, expr, pattern, escape_char: None } => {
                negate_if(negated, self.call(Function::Like, [&**expr, pattern])?)
            }
            Expr::Case { operand: None, conditions, else_result, .. } => {
                let branches = conditions
                    .iter()
                    .map(|when| Ok((self.node(&when.condition)?, self.node(&when.result)?)));
                let branches = branches.collect::<Result<_, Error>>()?;
                let otherwise =
                    else_result.as_deref().map(|result| self.node(result)).transpose()?;
                Node::Case(branches, otherwise.unwrap_or(Node::Literal(Scalar::Null)).into())
            }
            Expr::Function(function) => self.function(function)?,
            _ => return Err(unsupported(expr)),
        })
    }

    fn column(&mut self, name: &str) -> Result<Node, Error> {
        let node = Node::named(name, &mut self.columns);
        if self.columns.len() > limits::SQL_COLUMNS {
            let most = limits::SQL_COLUMNS;
            return Err(Error::invalid(format!("an expression names at most {most} columns")));
        }
        Ok(node)
    }

    /// Walks down the left side in a loop, since that is where a long chain nests.
    fn chain(&mut self, mut expr: &Expr) -> Result<Node, Error> {
        let mut links = Vec::new();
        while let Expr::BinaryOp { left, op, right } = expr {
            links.push((operator(op).ok_or_else(|| unsupported(op))?, right));
            expr = left;
        }
        let (first, mut chain) = (self.node(expr)?, Vec::new());
        let mut links = links.into_iter().rev().peekable();
        while let Some((operator, operand)) = links.next() {
            let (operand, mut joined) = (self.node(operand)?, Vec::new());
            // The parser ranks `||` with `*`, and SQLite above it.
            while let Some((next, text)) = links.next_if(|(next, _)| *next == Operator::Concatenate)
            {
                joined.push((next, self.node(text)?));
            }
            let is_alone = joined.is_empty();
            chain.push((
                operator,
                if is_alone { operand } else { Node::Chain(operand.into(), joined) },
            ));
        }
        Ok(Node::Chain(first.into(), chain))
    }

    /// The smallest integer has no positive twin, so a sign is read together with its digits.
    fn negation(&mut self, operand: &Expr) -> Result<Node, Error> {
        if let Expr::Value(ast::ValueWithSpan { value: Value::Number(digits, _), .. }) = operand
            && let Some(number) = Scalar::number(format!("-{digits}").as_bytes())
        {
            return Ok(Node::Literal(number));
        }
        self.call(Function::Negate, [operand])
    }

    fn call<'a>(
        &mut self,
        function: Function,
        operands: impl IntoIterator<Item = &'a Expr>,
    ) -> Result<Node, Error> {
        let operands = operands.into_iter().map(|operand| self.node(operand));
        Ok(Node::Call(function, operands.collect::<Result<_, _>>()?))
    }

    fn function(&mut self, call: &ast::Function) -> Result<Node, Error> {
        let name = call.name.to_string().to_ascii_lowercase();
        let (function, counts) = match name.as_str() {
            "abs" => (Function::Abs, 1..=1),
            "coalesce" => (Function::Coalesce, 2..=usize::MAX),
            "ifnull" => (Function::Coalesce, 2..=2),
            "length" => (Function::Length, 1..=1),
            "lower" => (Function::Lower, 1..=1),
            "max" => (Function::Max, 2..=usize::MAX),
            "min" => (Function::Min, 2..=usize::MAX),
            "round" => (Function::Round, 1..=2),
            "sqrt" => (Function::Sqrt, 1..=1),
            "upper" => (Function::Upper, 1..=1),
            _ => return Err(Error::invalid(format!("there is no function {}", quote(&name)))),
        };
        let list = match &call.args {
            FunctionArguments::List(list)
                if list.duplicate_treatment.is_none()
                    && list.clauses.is_empty()
                    && call.filter.is_none()
                    && call.over.is_none() =>
            {
                &list.args
            }
            _ => return Err(unsupported(call)),
        };
        if !counts.contains(&list.len()) {
            return Err(Error::invalid(format!("wrong number of arguments to {name}()")));
        }
        let arguments = list.iter().map(|argument| match argument {
            FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => Ok(expr),
            _ => Err(unsupported(call)),
        });
        self.call(function, arguments.collect::<Result<Vec<_>, _>>()?)
    }
}

fn literal(value: &Value) -> Option<Scalar> {
    match value {
        Value::Null => Some(Scalar::Null),
        Value::Boolean(boolean) => Some(Scalar::Integer((*boolean).into())),
        Value::Number(digits, _) => Scalar::number(digits.as_bytes()),
        Value::SingleQuotedString(text) => Some(Scalar::Text(text.clone().into())),
        _ => None,
    }
}

fn operator(operator: &BinaryOperator) -> Option<Operator> {
    Some(match operator {
        BinaryOperator::Plus => Operator::Add,
        BinaryOperator::Minus => Operator::Subtract,
        BinaryOperator::Multiply => Operator::Multiply,
        BinaryOperator::Divide => Operator::Divide,
        BinaryOperator::Modulo => Operator::Remainder,
        BinaryOperator::StringConcat => Operator::Concatenate,
        BinaryOperator::Eq => Operator::Equal,
        BinaryOperator::NotEq => Operator::NotEqual,
        BinaryOperator::Lt => Operator::Less,
        BinaryOperator::LtEq => Operator::LessOrEqual,
        BinaryOperator::Gt => Operator::Greater,
        BinaryOperator::GtEq => Operator::GreaterOrEqual,
        BinaryOperator::And => Operator::And,
        BinaryOperator::Or => Operator::Or,
        _ => return None,
    })
}

fn too_deep() -> Error {
    Error::invalid(format!("an expression nests at most {} deep", limits::SQL_DEPTH))
}

fn unsupported(syntax: &impl ToString) -> Error {
    Error::invalid(format!("{} is not supported in an expression", quote(syntax)))
}

fn quote(text: &impl ToString) -> String {
    format!("`{}`", cut(&text.to_string(), QUOTED_CHARS))
}

fn cut(text: &str, most_chars: usize) -> String {
    text.char_indices()
        .nth(most_chars)
        .map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
