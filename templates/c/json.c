/* ---- JSON, as much of it as a manifest needs. ---- */

/* The runner reads no number that is not whole. Those are JSON_OTHER, as null is. */
typedef enum { JSON_OTHER, JSON_BOOLEAN, JSON_INTEGER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonKind;

typedef struct Json {
    JsonKind kind;
    const char *key;  /* Within an object. */
    const char *text; /* Of a string. */
    int64_t integer;  /* Of an integer or a boolean. */
    size_t count;     /* Of an array or an object. */
    struct Json *first, *next;
} Json;

#define EACH(item, container) for (const Json *item = (container)->first; item; item = item->next)

static const Json JSON_ABSENT = {.key = "", .text = ""};
enum { DEEPEST_JSON = 32 };

static const Json *member(const Json *object, const char *key) {
    EACH(item, object) {
        if (equals(item->key, key)) return item;
    }
    return &JSON_ABSENT;
}

static bool has_member(const Json *object, const char *key) { return member(object, key) != &JSON_ABSENT; }

static const Json *element(const Json *array, size_t index) {
    EACH(item, array) {
        if (index-- == 0) return item;
    }
    return &JSON_ABSENT;
}

/* An object in which `member` finds the members of `changes` before those of `object`. */
static const Json *overlaid(Pool *pool, const Json *object, const Json *changes) {
    Json *whole = take(pool, 1 + changes->count, sizeof *whole), *next = whole;
    if (!whole) return NULL;
    *whole = *object;
    Json **link = &whole->first;
    EACH(item, changes) {
        *(*link = ++next) = *item;
        link = &next->next;
    }
    *link = object->first;
    whole->count += changes->count;
    return whole;
}

/* Strings are decoded in place: none is longer than its JSON form. */
typedef struct {
    Pool *pool;
    char *at;
    bool is_out_of_memory;
} Parser;

static bool consume(Parser *parser, const char *token) {
    parser->at += strspn(parser->at, " \t\r\n");
    if (strncmp(parser->at, token, strlen(token)) != 0) return false;
    parser->at += strlen(token);
    return true;
}

/* The value of the \uXXXX at `text`, or -1. */
static long escaped_unit(const char *text) {
    char digits[5] = {0};
    if (strncmp(text, "\\u", 2) != 0 || strspn(text + 2, "0123456789abcdefABCDEF") < 4) return -1;
    return strtol(memcpy(digits, text + 2, 4), NULL, 16);
}

static char *put_utf8(char *out, long point) {
    static const int leads[] = {0x00, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (char)(leads[more] | point >> 6 * more);
    while (more--) *out++ = (char)(0x80 | (point >> 6 * more & 0x3f));
    return out;
}

/* What follows an opening quote. */
static const char *parse_string(Parser *parser) {
    static const char escapes[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    char *start = parser->at, *in = start, *out = start;
    while (*in != '"') {
        long point = escaped_unit(in), low = point >> 10 == 0xd800 >> 10 ? escaped_unit(in + 6) : -1;
        if (low >= 0xdc00 && low <= 0xdfff) {
            out = put_utf8(out, 0x10000 + ((point & 0x3ff) << 10) + (low & 0x3ff));
            in += 12;
        } else if (point >= 0) {
            out = put_utf8(out, point);
            in += 6;
        } else if (*in == '\\' && in[1] && strchr(escapes, in[1])) {
            *out++ = meanings[strchr(escapes, in[1]) - escapes];
            in += 2;
        } else if (*in && *in != '\\') {
            *out++ = *in++;
        } else {
            return NULL;
        }
    }
    parser->at = in + 1;
    *out = '\0';
    return start;
}

static bool parse_number(Parser *parser, Json *value) {
    char *end, *start = parser->at;
    parser->at += strspn(start, "+-.0123456789eE");
    errno = 0;
    long long integer = strtoll(start, &end, 10);
    if (end == parser->at && !errno) {
        value->kind = JSON_INTEGER;
        value->integer = integer;
    }
    return end != start;
}

static Json *parse_value(Parser *parser, int depth);

/* What follows an opening bracket or brace. */
static bool parse_items(Parser *parser, Json *container, JsonKind kind, int depth) {
    const char *closer = kind == JSON_OBJECT ? "}" : "]";
    container->kind = kind;
    for (Json **link = &container->first; !consume(parser, closer); link = &(*link)->next) {
        const char *key = "";
        if (container->count++ && !consume(parser, ",")) return false;
        if (kind == JSON_OBJECT && !(consume(parser, "\"") && (key = parse_string(parser)) && consume(parser, ":"))) {
            return false;
        }
        if (depth == DEEPEST_JSON || !(*link = parse_value(parser, depth + 1))) return false;
        (*link)->key = key;
    }
    return true;
}

static Json *parse_value(Parser *parser, int depth) {
    Json *value = take(parser->pool, 1, sizeof *value);
    if ((parser->is_out_of_memory = !value)) return NULL;
    *value = JSON_ABSENT;
    if (consume(parser, "{")) return parse_items(parser, value, JSON_OBJECT, depth) ? value : NULL;
    if (consume(parser, "[")) return parse_items(parser, value, JSON_ARRAY, depth) ? value : NULL;
    if (consume(parser, "\"")) {
        value->kind = JSON_STRING;
        return (value->text = parse_string(parser)) ? value : NULL;
    }
    if ((value->integer = consume(parser, "true")) || consume(parser, "false")) {
        value->kind = JSON_BOOLEAN;
        return value;
    }
    return consume(parser, "null") || parse_number(parser, value) ? value : NULL;
}
